/* Short names and small models for the C scenarios. */
#define _GNU_SOURCE
#include <NeuralNetworks.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define NN(name) ANeuralNetworks##name
#define K(name) ANEURALNETWORKS_##name
#define LIST(...) sizeof((uint32_t[]){__VA_ARGS__}) / 4, (uint32_t[]){__VA_ARGS__}

#define ASSERT(condition) \
    do { if (!(condition)) { fprintf(stderr, "FAILED at line %d: %s\n", __LINE__, #condition); exit(1); } } while (0)
#define GIVES(code, call) \
    do { \
        int got = ANeuralNetworks##call; \
        if (got != ANEURALNETWORKS_##code) { \
            fprintf(stderr, "FAILED at line %d: %s gave %d, not %s\n", __LINE__, #call, got, #code); \
            exit(1); \
        } \
    } while (0)
#define OK(call) GIVES(NO_ERROR, call)

typedef NN(Model) Model;
typedef NN(Compilation) Compilation;
typedef NN(Execution) Execution;
typedef NN(Memory) Memory;
typedef NN(Event) Event;
typedef NN(OperandType) Type;

#define TENSOR(code, ...) (&(Type){K(code), LIST(__VA_ARGS__), 0, 0})
#define FLOATS(...) TENSOR(TENSOR_FLOAT32, __VA_ARGS__)
#define SCALAR(code) (&(Type){K(code), 0, NULL, 0, 0})

static const int32_t zero = 0;

static Model* new_model(int count, Type* types[]) {
    Model* model;
    OK(Model_create(&model));
    for (int i = 0; i < count; i++) OK(Model_addOperand(model, types[i]));
    return model;
}

/* y = x + x, for a vector of this length; 0 is any. Its operands are x, the activation and y. */
static Model* twice(uint32_t length) {
    Model* model = new_model(3, (Type*[]){FLOATS(length), SCALAR(INT32), FLOATS(length)});
    OK(Model_setOperandValue(model, 1, &zero, 4));
    OK(Model_addOperation(model, K(ADD), LIST(0, 0, 1), LIST(2)));
    OK(Model_identifyInputsAndOutputs(model, LIST(0), LIST(2)));
    OK(Model_finish(model));
    return model;
}

static const NN(Device)* device(uint32_t index) {
    NN(Device)* found;
    OK(_getDevice(index, &found));
    return found;
}

static Compilation* for_one_device(Model* model) {
    Compilation* compilation;
    OK(Compilation_createForDevices(model, (const NN(Device)*[]){device(0)}, 1, &compilation));
    return compilation;
}

/* Frees the model. */
static Compilation* compile(Model* model) {
    Compilation* compilation = for_one_device(model);
    OK(Compilation_finish(compilation));
    NN(Model_free)(model);
    return compilation;
}

static Execution* new_execution(Compilation* compilation) {
    Execution* execution;
    OK(Execution_create(compilation, &execution));
    return execution;
}

/* From one vector of two floats to another. */
static Execution* between(Compilation* compilation, const float* x, float* y) {
    Execution* execution = new_execution(compilation);
    OK(Execution_setInput(execution, 0, FLOATS(2), x, 8));
    OK(Execution_setOutput(execution, 0, NULL, y, 8));
    return execution;
}

static Memory* shared(size_t size, int protection, float** view) {
    int fd = memfd_create("test", 0);
    ASSERT(ftruncate(fd, size) == 0);
    *view = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    Memory* memory;
    OK(Memory_createFromFd(size, protection, fd, 0, &memory));
    close(fd);
    return memory;
}

static int polled(int fd, int milliseconds) {
    struct pollfd request = {fd, POLLIN, 0};
    poll(&request, 1, milliseconds);
    return request.revents;
}

/* Let the test look at the daemon, or harm it. */
static void pause_for_test(void) {
    puts("paused");
    fflush(stdout);
    getchar();
}
