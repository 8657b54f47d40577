/* Programs that use the C API. The argument names one; each exits with 0 if all went as Android documents. */
#include "support.h"

static void building(void) {
    Model* m = new_model(5, (Type*[]){FLOATS(2), SCALAR(INT32), FLOATS(2), FLOATS(2), TENSOR(TENSOR_INT32, 2)});
    GIVES(BAD_DATA, Model_addOperand(m, &(Type){99, 0, NULL, 0, 0}));
    GIVES(BAD_DATA, Model_addOperand(m, TENSOR(INT32, 2)));
    GIVES(BAD_DATA, Model_addOperand(m, TENSOR(TENSOR_QUANT8_ASYMM, 2))); /* without a scale */
    GIVES(BAD_DATA, Model_addOperand(m, &(Type){K(TENSOR_QUANT8_ASYMM), LIST(2), 1, 256}));
    GIVES(BAD_DATA, Model_addOperand(m, &(Type){K(TENSOR_FLOAT32), 2, NULL, 0, 0}));
    GIVES(BAD_DATA, Model_addOperand(m, FLOATS(1 << 16, 1 << 16)));
    GIVES(BAD_DATA, Model_setOperandValue(m, 5, &zero, 4));
    GIVES(BAD_DATA, Model_setOperandValue(m, -1, &zero, 4));
    GIVES(BAD_DATA, Model_setOperandValue(m, 1, &zero, 3));
    GIVES(BAD_DATA, Model_setOperandSymmPerChannelQuantParams(m, 0, &(NN(SymmPerChannelQuantParams)){0, 2, (float[]){1, 1}}));
    GIVES(BAD_DATA, Model_addOperation(m, 106, LIST(0), LIST(2)));
    GIVES(BAD_DATA, Model_addOperation(m, K(ADD), LIST(0, 0), LIST(2)));
    GIVES(BAD_DATA, Model_addOperation(m, K(ADD), LIST(0, 4, 1), LIST(2)));
    GIVES(BAD_DATA, Model_addOperation(m, K(ADD), LIST(0, 0, 1), LIST(5)));
    GIVES(BAD_DATA, Model_identifyInputsAndOutputs(m, LIST(0), LIST(0)));

    /* Operations come in any order, and values after them. A small value is copied at once. */
    OK(Model_addOperation(m, K(MUL), LIST(2, 2, 1), LIST(3)));
    OK(Model_addOperation(m, K(ADD), LIST(0, 0, 1), LIST(2)));
    int32_t activation = K(FUSED_RELU6);
    OK(Model_setOperandValue(m, 1, &activation, 4));
    activation = 99;
    OK(Model_setOperandValue(m, 4, NULL, 0));
    GIVES(BAD_DATA, Model_identifyInputsAndOutputs(m, LIST(1), LIST(3)));
    OK(Model_identifyInputsAndOutputs(m, LIST(0), LIST(3)));
    Compilation* c = (Compilation*)1;
    GIVES(BAD_STATE, Compilation_create(m, &c));
    ASSERT(c == NULL);
    OK(Model_finish(m));
    GIVES(BAD_STATE, Model_finish(m));
    GIVES(BAD_STATE, Model_addOperand(m, FLOATS(2)));
    GIVES(BAD_STATE, Model_relaxComputationFloat32toFloat16(m, true));
    bool supported[3] = {false, false, false};
    OK(Model_getSupportedOperationsForDevices(m, (const NN(Device)*[]){device(0)}, 1, supported));
    ASSERT(supported[0] && supported[1] && !supported[2]);
    float y[2];
    OK(Execution_compute(between(compile(m), (float[]){1, 2}, y)));
    ASSERT(y[0] == 4 && y[1] == 6);
    GIVES(BAD_DATA, Model_finish(m)); /* it has been freed */

    m = new_model(4, (Type*[]){FLOATS(2), SCALAR(INT32), FLOATS(2), FLOATS(2)});
    OK(Model_addOperation(m, K(ADD), LIST(0, 3, 1), LIST(2)));
    OK(Model_addOperation(m, K(ABS), LIST(2), LIST(3)));
    OK(Model_identifyInputsAndOutputs(m, LIST(0, 1), LIST(3)));
    GIVES(BAD_DATA, Model_finish(m)); /* a cycle */
    GIVES(BAD_STATE, Compilation_create(m, &c));
}

static void devices(void) {
    uint32_t count;
    OK(_getDeviceCount(&count));
    ASSERT(count >= 2 && device(0) == device(0));
    GIVES(BAD_DATA, _getDevice(count, &(NN(Device)*){0}));
    Model* m = twice(2);
    for (uint32_t i = 0; i < count; i++) {
        const char *name, *version;
        int32_t type;
        int64_t level;
        bool extended = true;
        OK(Device_getName(device(i), &name));
        OK(Device_getVersion(device(i), &version));
        OK(Device_getType(device(i), &type));
        OK(Device_getFeatureLevel(device(i), &level));
        OK(Device_getExtensionSupport(device(i), "com.example.x", &extended));
        OK(Device_wait(device(i)));
        ASSERT(type == K(DEVICE_CPU) && level == NN(_getRuntimeFeatureLevel)() && *version && !extended);
        Compilation* c;
        float y[2];
        OK(Compilation_createForDevices(m, (const NN(Device)*[]){device(i)}, 1, &c));
        OK(Compilation_finish(c));
        OK(Execution_compute(between(c, (float[]){1, 2}, y)));
        printf("%s %g %g\n", name, y[0], y[1]);
    }
    ASSERT(NN(_getDefaultLoopTimeout)() == 2000000000 && NN(_getMaximumLoopTimeout)() == 15000000000);
    Compilation* c;
    GIVES(BAD_DATA, Compilation_createForDevices(m, (const NN(Device)*[]){device(0), device(0)}, 2, &c));
    GIVES(BAD_DATA, Compilation_createForDevices(m, (const NN(Device)*[]){device(0)}, 0, &c));
    GIVES(UNEXPECTED_NULL, Compilation_createForDevices(m, (const NN(Device)*[]){NULL}, 1, &c));
    GIVES(BAD_DATA, Model_getExtensionOperandType(m, "com.example.x", 0, &(int32_t){0}));
    GIVES(OP_FAILED, Memory_createFromAHardwareBuffer((AHardwareBuffer*)&zero, &(Memory*){0}));
}

static void states(void) {
    Compilation* c;
    Execution* e;
    uint32_t number;
    uint64_t driver, engine;
    OK(Compilation_create(twice(2), &c));
    GIVES(BAD_STATE, Execution_create(c, &e));
    GIVES(BAD_STATE, Burst_create(c, &(NN(Burst)*){0}));
    GIVES(BAD_STATE, Compilation_getPreferredMemoryPaddingForInput(c, 0, &number));
    GIVES(BAD_DATA, Compilation_setPreference(c, 3));
    GIVES(BAD_DATA, Compilation_setPriority(c, 1));
    GIVES(BAD_DATA, Compilation_setTimeout(c, 1)); /* it needs one named device */
    OK(Compilation_setPreference(c, K(PREFER_LOW_POWER)));
    OK(Compilation_setPriority(c, K(PRIORITY_HIGH)));
    OK(Compilation_finish(c));
    GIVES(BAD_STATE, Compilation_finish(c));
    GIVES(BAD_STATE, Compilation_setPreference(c, 0));
    GIVES(BAD_DATA, Compilation_getPreferredMemoryAlignmentForOutput(c, 1, &number));
    OK(Compilation_getPreferredMemoryAlignmentForOutput(c, 0, &number));
    ASSERT(number == 64);

    float x[3] = {1, 2, 3}, y[3] = {0, 0, -1};
    e = new_execution(c);
    GIVES(BAD_DATA, Execution_setMeasureTiming(e, true));
    GIVES(BAD_DATA, Execution_setTimeout(e, 1));
    GIVES(BAD_DATA, Execution_setInput(e, 1, NULL, x, 8));
    GIVES(BAD_DATA, Execution_setInput(e, 0, NULL, x, 4));
    GIVES(BAD_DATA, Execution_setInput(e, 0, NULL, x, 12));
    GIVES(BAD_DATA, Execution_setInput(e, 0, FLOATS(3), x, 12));
    OK(Execution_setInput(e, 0, NULL, x, 8));
    GIVES(BAD_STATE, Execution_setInput(e, 0, NULL, x, 8));
    GIVES(BAD_STATE, Execution_enableInputAndOutputPadding(e, true));
    GIVES(BAD_STATE, Execution_getOutputOperandRank(e, 0, &number));
    GIVES(BAD_DATA, Execution_compute(e)); /* its output is not set */
    GIVES(BAD_STATE, Execution_getOutputOperandRank(e, 0, &number));

    e = new_execution(c);
    OK(Execution_enableInputAndOutputPadding(e, true));
    OK(Execution_setInput(e, 0, NULL, x, 12));
    OK(Execution_setOutput(e, 0, NULL, y, 12));
    OK(Execution_compute(e));
    ASSERT(y[0] == 2 && y[1] == 4 && y[2] == -1);
    GIVES(BAD_STATE, Execution_compute(e));
    GIVES(BAD_STATE, Execution_setReusable(e, true));
    GIVES(BAD_STATE, Execution_getDuration(e, K(DURATION_IN_DRIVER), &driver));
    ASSERT(driver == UINT64_MAX);

    NN(Burst)* burst;
    OK(Burst_create(c, &burst));
    Compilation* timed = compile(twice(2));
    e = between(timed, x, y);
    GIVES(BAD_DATA, Execution_burstCompute(e, burst));
    NN(Burst_free)(burst);
    OK(Burst_create(timed, &burst));
    OK(Execution_setMeasureTiming(e, true));
    OK(Execution_setReusable(e, true));
    for (int i = 0; i < 4; i++) {
        x[0] = i;
        OK(Execution_burstCompute(e, burst));
        ASSERT(y[0] == 2 * i);
    }
    GIVES(BAD_DATA, Execution_getDuration(e, 4, &driver));
    OK(Execution_getDuration(e, K(DURATION_IN_DRIVER), &driver));
    OK(Execution_getDuration(e, K(DURATION_ON_HARDWARE), &engine));
    ASSERT(0 < engine && engine <= driver && driver < UINT64_MAX);
}

/* y = x[0 : n], where n is an input, so one execution's output changes its shape from run to run. */
static void shapes(void) {
    Model* m = new_model(4, (Type*[]){FLOATS(0), TENSOR(TENSOR_INT32, 1), TENSOR(TENSOR_INT32, 1), FLOATS(0)});
    OK(Model_setOperandValue(m, 1, &zero, 4));
    OK(Model_addOperation(m, K(SLICE), LIST(0, 1, 2), LIST(3)));
    OK(Model_identifyInputsAndOutputs(m, LIST(0, 2), LIST(3)));
    OK(Model_finish(m));
    Compilation* c = compile(m);
    float x[] = {1, 2, 3, 4}, *y;
    Memory* memory = shared(16, PROT_READ | PROT_WRITE, &y);
    for (int in_memory = 0; in_memory < 2; in_memory++) {
        int32_t n;
        Execution* e = new_execution(c);
        OK(Execution_setReusable(e, true));
        GIVES(BAD_DATA, Execution_setInput(e, 0, NULL, x, 16));
        OK(Execution_setInput(e, 0, FLOATS(4), x, 16));
        OK(Execution_setInput(e, 1, NULL, &n, 4));
        if (in_memory) OK(Execution_setOutputFromMemory(e, 0, NULL, memory, 0, 12));
        else OK(Execution_setOutput(e, 0, NULL, y, 12));
        for (int i = 0; i < 6; i++) {
            uint32_t rank = 0, extent = 0;
            n = (int[]){4, 2, 4, 4, 3, 1}[i];
            memset(y, 0, 16);
            int expected = n > 3 ? K(OUTPUT_INSUFFICIENT_SIZE) : K(NO_ERROR);
            ASSERT(NN(Execution_compute)(e) == expected);
            ASSERT(NN(Execution_getOutputOperandRank)(e, 0, &rank) == expected && rank == 1);
            ASSERT(NN(Execution_getOutputOperandDimensions)(e, 0, &extent) == expected && extent == (uint32_t)n);
            ASSERT(n > 3 ? y[3] == 0 : y[n - 1] == n && y[n] == 0);
        }
        GIVES(BAD_DATA, Execution_getOutputOperandRank(e, 1, &(uint32_t){0}));
        GIVES(BAD_DATA, Execution_startComputeWithDependencies(e, NULL, 0, 0, &(Event*){0}));
    }
}

static void memories(void) {
    float *weights, *data;
    Memory *constant = shared(4096, PROT_READ, &weights), *pool = shared(4096, PROT_READ | PROT_WRITE, &data), *none;
    GIVES(BAD_DATA, Memory_createFromFd(16, PROT_READ, -1, 0, &none));
    GIVES(BAD_DATA, Memory_createFromFd(16, PROT_READ, memfd_create("short", 0), 0, &none));
    weights[1] = 10, weights[2] = 20, data[0] = 1, data[1] = 2;
    Model* m = new_model(4, (Type*[]){FLOATS(2), FLOATS(2), SCALAR(INT32), FLOATS(2)});
    GIVES(BAD_DATA, Model_setOperandValueFromMemory(m, 1, constant, 4092, 8));
    GIVES(BAD_DATA, Model_setOperandValueFromMemory(m, 1, constant, SIZE_MAX, 8));
    OK(Model_setOperandValueFromMemory(m, 1, constant, 4, 8));
    OK(Model_setOperandValue(m, 2, &zero, 4));
    OK(Model_addOperation(m, K(ADD), LIST(0, 1, 2), LIST(3)));
    OK(Model_identifyInputsAndOutputs(m, LIST(0), LIST(3)));
    OK(Model_finish(m));
    Compilation *add = compile(m), *any = compile(twice(0));
    Execution* e = new_execution(add);
    GIVES(BAD_DATA, Execution_setOutputFromMemory(e, 0, NULL, constant, 0, 8));
    GIVES(BAD_DATA, Execution_setInputFromMemory(e, 0, NULL, pool, 0, 0));
    OK(Execution_setInputFromMemory(e, 0, NULL, pool, 0, 8));
    OK(Execution_setOutputFromMemory(e, 0, NULL, pool, 8, 8));
    OK(Execution_compute(e));
    ASSERT(data[2] == 11 && data[3] == 22 && data[4] == 0);

    NN(MemoryDesc)* d;
    Memory *held, *other, *pair = shared(8, PROT_READ | PROT_WRITE, &data);
    OK(MemoryDesc_create(&d));
    GIVES(BAD_DATA, MemoryDesc_finish(d));
    OK(MemoryDesc_addInputRole(d, any, 0, 1));
    GIVES(BAD_STATE, Memory_createFromDesc(d, &held));
    GIVES(BAD_DATA, MemoryDesc_addInputRole(d, any, 0, 1));
    GIVES(BAD_DATA, MemoryDesc_addOutputRole(d, add, 1, 1));
    GIVES(BAD_DATA, MemoryDesc_addOutputRole(d, add, 0, 0));
    OK(MemoryDesc_addOutputRole(d, add, 0, 0.5));
    GIVES(BAD_DATA, MemoryDesc_setDimensions(d, LIST(3)));
    OK(MemoryDesc_setDimensions(d, LIST(2)));
    OK(MemoryDesc_finish(d));
    GIVES(BAD_STATE, MemoryDesc_setDimensions(d, LIST(2)));
    OK(Memory_createFromDesc(d, &held));
    OK(Memory_createFromDesc(d, &other));
    NN(MemoryDesc_free)(d);

    float y[2];
    Execution *writer = new_execution(add), *reader = new_execution(any);
    GIVES(BAD_DATA, Execution_setInputFromMemory(writer, 0, NULL, held, 0, 0)); /* not one of its roles */
    GIVES(BAD_DATA, Execution_setOutputFromMemory(writer, 0, NULL, held, 0, 8));
    OK(Execution_setInput(writer, 0, NULL, (float[]){3, 4}, 8));
    OK(Execution_setOutputFromMemory(writer, 0, NULL, held, 0, 0));
    OK(Execution_setReusable(reader, true));
    GIVES(BAD_DATA, Execution_setInputFromMemory(reader, 0, FLOATS(3), held, 0, 0));
    OK(Execution_setInputFromMemory(reader, 0, FLOATS(2), held, 0, 0));
    OK(Execution_setOutput(reader, 0, NULL, y, 8));
    GIVES(OP_FAILED, Execution_compute(reader)); /* nothing has written it */
    GIVES(BAD_DATA, Memory_copy(held, pair));
    OK(Execution_compute(writer));
    OK(Execution_compute(reader));
    ASSERT(y[0] == 26 && y[1] == 48);
    OK(Memory_copy(held, other));
    OK(Memory_copy(other, pair));
    ASSERT(data[0] == 13 && data[1] == 24);
    GIVES(BAD_DATA, Memory_copy(pool, held)); /* of another size, and the failure spoils it */
    GIVES(OP_FAILED, Execution_compute(reader));
    data[0] = 5;
    OK(Memory_copy(pair, held));
    OK(Execution_compute(reader));
    ASSERT(y[0] == 10 && y[1] == 48);
}

static void fences(void) {
    Compilation* c = compile(twice(2));
    float x[2] = {0, 0}, middle[2] = {0, 0}, y[2] = {0, 0};
    Execution *first = between(c, x, middle), *second = between(c, middle, y);
    OK(Execution_setReusable(first, true));
    OK(Execution_setReusable(second, true));
    Event *gate, *a, *b;
    int signal = eventfd(0, 0), fd, ends[2];
    GIVES(BAD_DATA, Event_createFromSyncFenceFd(-1, &gate));
    OK(Event_createFromSyncFenceFd(signal, &gate));
    OK(Execution_startComputeWithDependencies(first, (const Event*[]){gate}, 1, 0, &a));
    OK(Execution_startComputeWithDependencies(second, (const Event*[]){a}, 1, 60000000000, &b));
    OK(Event_getSyncFenceFd(b, &fd));
    ASSERT(polled(fd, 50) == 0);
    GIVES(BAD_STATE, Execution_compute(first));
    NN(Execution_free)(first); /* ignored while it runs */
    x[0] = 1, x[1] = 2;        /* inputs are read only after the gate opens */
    eventfd_write(signal, 1);
    ASSERT(polled(fd, -1) & POLLIN && y[0] == 4 && y[1] == 8);
    OK(Event_wait(b));
    OK(Event_wait(a));
    NN(Event_free)(a), NN(Event_free)(b), NN(Event_free)(gate);

    x[0] = 3;
    OK(Execution_startCompute(first, &a));
    GIVES(BAD_DATA, Event_getSyncFenceFd(a, &fd));
    ASSERT(fd == -1);
    OK(Execution_startComputeWithDependencies(second, (const Event*[]){a}, 1, 0, &b));
    NN(Event_free)(b); /* which waits */
    ASSERT(y[0] == 12);

    /* A fence that hangs up fails all that wait for it. */
    ASSERT(pipe2(ends, O_CLOEXEC) == 0);
    OK(Event_createFromSyncFenceFd(ends[0], &gate));
    OK(Execution_startComputeWithDependencies(first, (const Event*[]){gate}, 1, 0, &a));
    OK(Execution_startComputeWithDependencies(second, (const Event*[]){a}, 1, 0, &b));
    close(ends[1]);
    GIVES(OP_FAILED, Event_wait(b));
    GIVES(OP_FAILED, Event_wait(a));
    GIVES(OP_FAILED, Execution_startComputeWithDependencies(first, (const Event*[]){b}, 1, 0, &a));
    ASSERT(a == NULL);

    Execution* hasty = between(c, x, y);
    OK(Execution_setTimeout(hasty, 1000000));
    OK(Event_createFromSyncFenceFd(eventfd(0, 0), &gate));
    OK(Execution_startComputeWithDependencies(hasty, (const Event*[]){gate}, 1, 0, &a));
    GIVES(MISSED_DEADLINE_TRANSIENT, Event_wait(a));
}

/* while (x < 100) x = x + x, which never ends for 0. */
static void loops(void) {
    Model* test = new_model(3, (Type*[]){FLOATS(1), FLOATS(1), TENSOR(TENSOR_BOOL8, 1)});
    OK(Model_setOperandValue(test, 1, &(float){100}, 4));
    OK(Model_addOperation(test, K(LESS), LIST(0, 1), LIST(2)));
    OK(Model_identifyInputsAndOutputs(test, LIST(0), LIST(2)));
    Model* loop = new_model(4, (Type*[]){SCALAR(MODEL), SCALAR(MODEL), FLOATS(1), FLOATS(1)});
    GIVES(BAD_STATE, Model_setOperandValueFromModel(loop, 0, test));
    OK(Model_finish(test));
    OK(Model_setOperandValueFromModel(loop, 0, test));
    OK(Model_setOperandValueFromModel(loop, 1, twice(1)));
    GIVES(BAD_DATA, Model_addOperation(loop, K(WHILE), LIST(1, 0, 2), LIST(3)));
    OK(Model_addOperation(loop, K(WHILE), LIST(0, 1, 2), LIST(3)));
    OK(Model_identifyInputsAndOutputs(loop, LIST(2), LIST(3)));
    OK(Model_finish(loop));

    /* if (flag) loop(x) else x + x, which nests the loop's own subgraphs. */
    Model* m = new_model(5, (Type*[]){TENSOR(TENSOR_BOOL8, 1), SCALAR(MODEL), SCALAR(MODEL), FLOATS(1), FLOATS(1)});
    OK(Model_setOperandValueFromModel(m, 2, twice(1)));
    OK(Model_setOperandValueFromModel(m, 1, loop));
    OK(Model_addOperation(m, K(IF), LIST(0, 1, 2, 3), LIST(4)));
    OK(Model_identifyInputsAndOutputs(m, LIST(0, 3), LIST(4)));
    OK(Model_finish(m));
    Compilation* c = compile(m);
    for (int i = 0; i < 4; i++) {
        float x = i < 2 ? 3 : 0, y = 0;
        bool flag = i > 0;
        Execution* e = new_execution(c);
        OK(Execution_setInput(e, 0, NULL, &flag, 1));
        OK(Execution_setInput(e, 1, NULL, &x, 4));
        OK(Execution_setOutput(e, 0, NULL, &y, 4));
        OK(Execution_setLoopTimeout(e, i == 2 ? 1000000 : UINT64_MAX));
        OK(Execution_setTimeout(e, i == 3 ? 20000000 : 0));
        ASSERT(NN(Execution_compute)(e) == (i < 2 ? K(NO_ERROR) : K(MISSED_DEADLINE_TRANSIENT)));
        ASSERT(y == (i == 0 ? 6 : i == 1 ? 192 : 0));
    }
}

static void* compute_many(void* seed) {
    Compilation* c = compile(twice(2));
    for (int i = 0; i < 50; i++) {
        float x[2] = {(intptr_t)seed, i}, y[2];
        Execution* e = between(c, x, y);
        OK(Execution_compute(e));
        ASSERT(y[0] == 2 * x[0] && y[1] == 2 * i);
        NN(Execution_free)(e);
    }
    NN(Compilation_free)(c);
    return NULL;
}

/* The first calls race, and come from threads that end before the program does. */
static void threads(void) {
    pthread_t all[4];
    for (intptr_t i = 0; i < 4; i++) pthread_create(&all[i], NULL, compute_many, (void*)i);
    for (int i = 0; i < 4; i++) pthread_join(all[i], NULL);
    compute_many(NULL);
}

static void process(void) {
    signal(SIGINT, SIG_DFL);
    signal(SIGPIPE, SIG_DFL);
    float y[2];
    Compilation* c = compile(twice(2));
    ASSERT(signal(SIGINT, SIG_DFL) == SIG_DFL && signal(SIGPIPE, SIG_DFL) == SIG_DFL);
    int status;
    if (fork() == 0) _exit(NN(Execution_create)(c, &(Execution*){0}));
    wait(&status);
    ASSERT(WEXITSTATUS(status) == K(OP_FAILED));
    OK(Execution_compute(between(c, (float[]){1, 2}, y)));
    ASSERT(y[1] == 4);
}

/* Everything is freed before its user. The test restarts the daemon at the first pause, and counts at the second. */
static void lifetimes(void) {
    float *x, y[2];
    Memory* memory = shared(8, PROT_READ, &x);
    Compilation* c = compile(twice(2));
    Execution* e = new_execution(c);
    OK(Execution_setReusable(e, true));
    OK(Execution_setInputFromMemory(e, 0, NULL, memory, 0, 8));
    OK(Execution_setOutput(e, 0, NULL, y, 8));
    NN(Memory_free)(memory);
    NN(Compilation_free)(c);
    for (int i = 1; i < 3; i++) {
        x[1] = i;
        OK(Execution_compute(e));
        ASSERT(y[1] == 2 * i);
        if (i == 2) NN(Execution_free)(e);
        pause_for_test();
    }
}

/* The same token for another model: the cache answers in the same folder, and not in another. */
static void caching(void) {
    const uint8_t token[K(BYTE_SIZE_OF_CACHE_TOKEN)] = {1};
    for (int i = 0; i < 3; i++) {
        Model* m = new_model(2, (Type*[]){FLOATS(2), FLOATS(2)});
        OK(Model_addOperation(m, i ? K(NEG) : K(ABS), LIST(0), LIST(1)));
        OK(Model_identifyInputsAndOutputs(m, LIST(0), LIST(1)));
        OK(Model_finish(m));
        Compilation* c = for_one_device(m);
        OK(Compilation_setCaching(c, i < 2 ? "/app/one" : "/app/two", token));
        OK(Compilation_setTimeout(c, 60000000000));
        OK(Compilation_finish(c));
        float y[2];
        OK(Execution_compute(between(c, (float[]){1, 2}, y)));
        ASSERT(y[0] == (i < 2 ? 1 : -1));
    }
}

int main(int count, char** words) {
#define SCENARIO(name) if (count == 2 && !strcmp(words[1], #name)) return name(), 0;
    SCENARIO(building) SCENARIO(devices) SCENARIO(states) SCENARIO(shapes) SCENARIO(memories) SCENARIO(fences)
    SCENARIO(loops) SCENARIO(threads) SCENARIO(process) SCENARIO(lifetimes) SCENARIO(caching)
    return 2;
}
