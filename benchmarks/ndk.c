/* Times calls into libneuralnetworks.so for benchmarks/ndk.py. Each line of input names a way to run y = x + x and
 * a count, and is answered with that many times in seconds. */
#define _GNU_SOURCE
#include <NeuralNetworks.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define CALL(call) do { if (ANeuralNetworks##call) exit(1); } while (0)

enum { LENGTH = 64, BYTES = 4 * LENGTH };
static float x[LENGTH] = {21}, y[LENGTH];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static ANeuralNetworksCompilation* compile(void) {
    ANeuralNetworksOperandType vector = {ANEURALNETWORKS_TENSOR_FLOAT32, 1, (uint32_t[]){LENGTH}, 0, 0};
    ANeuralNetworksOperandType integer = {ANEURALNETWORKS_INT32, 0, NULL, 0, 0};
    ANeuralNetworksModel* model;
    ANeuralNetworksCompilation* compilation;
    CALL(Model_create(&model));
    for (int i = 0; i < 3; i++) CALL(Model_addOperand(model, i == 1 ? &integer : &vector));
    CALL(Model_setOperandValue(model, 1, &(int32_t){0}, 4));
    CALL(Model_addOperation(model, ANEURALNETWORKS_ADD, 3, (uint32_t[]){0, 0, 1}, 1, (uint32_t[]){2}));
    CALL(Model_identifyInputsAndOutputs(model, 1, (uint32_t[]){0}, 1, (uint32_t[]){2}));
    CALL(Model_finish(model));
    CALL(Compilation_create(model, &compilation));
    CALL(Compilation_finish(compilation));
    return compilation;
}

static ANeuralNetworksExecution* with_buffers(ANeuralNetworksCompilation* compilation) {
    ANeuralNetworksExecution* execution;
    CALL(Execution_create(compilation, &execution));
    CALL(Execution_setInput(execution, 0, NULL, x, BYTES));
    CALL(Execution_setOutput(execution, 0, NULL, y, BYTES));
    return execution;
}

int main(void) {
    ANeuralNetworksCompilation* compilation = compile();
    ANeuralNetworksExecution *buffers = with_buffers(compilation), *shared;
    CALL(Execution_setReusable(buffers, true));

    int fd = memfd_create("tensors", MFD_ALLOW_SEALING);
    if (ftruncate(fd, 2 * BYTES) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK)) return 1;
    float* mapped = memcpy(mmap(NULL, 2 * BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), x, BYTES);
    ANeuralNetworksMemory* memory;
    CALL(Memory_createFromFd(2 * BYTES, PROT_READ | PROT_WRITE, fd, 0, &memory));
    CALL(Execution_create(compilation, &shared));
    CALL(Execution_setReusable(shared, true));
    CALL(Execution_setInputFromMemory(shared, 0, NULL, memory, 0, BYTES));
    CALL(Execution_setOutputFromMemory(shared, 0, NULL, memory, BYTES, BYTES));

    char way[16];
    for (int count; scanf("%15s %d", way, &count) == 2;) {
        ANeuralNetworksExecution* reused = !strcmp(way, "shared") ? shared : !strcmp(way, "buffers") ? buffers : NULL;
        float* result = reused == shared ? mapped + LENGTH : y;
        double times[count];
        for (int i = 0; i < count; i++) {
            *result = 0;
            double start = now();
            ANeuralNetworksExecution* execution = reused ? reused : with_buffers(compilation);
            if (strcmp(way, "background")) {
                CALL(Execution_compute(execution));
            } else {
                ANeuralNetworksEvent* event;
                CALL(Execution_startCompute(execution, &event));
                CALL(Event_wait(event));
                ANeuralNetworksEvent_free(event);
            }
            if (!reused) ANeuralNetworksExecution_free(execution);
            times[i] = now() - start;
            if (*result != 42) return 1;
        }
        for (int i = 0; i < count; i++) printf("%.9f ", times[i]);
        puts("");
        fflush(stdout);
    }
}
