/* Adds two vectors through Android's NNAPI. See docs/ndk.md. */
#include <android/NeuralNetworks.h>
#include <stdio.h>
#include <stdlib.h>

/* The library has already written the cause to stderr. */
#define CHECK(call) do { if ((call) != ANEURALNETWORKS_NO_ERROR) exit(1); } while (0)

int main(void) {
    const uint32_t shape[] = {3};
    const ANeuralNetworksOperandType vector = {ANEURALNETWORKS_TENSOR_FLOAT32, 1, shape, 0, 0};
    const ANeuralNetworksOperandType integer = {ANEURALNETWORKS_INT32, 0, NULL, 0, 0};
    const float addend[] = {10, 20, 30};
    const int32_t activation = ANEURALNETWORKS_FUSED_NONE;
    enum { X, ADDEND, ACTIVATION, Y }; /* operands are numbered as they are added */

    ANeuralNetworksModel* model;
    CHECK(ANeuralNetworksModel_create(&model));
    for (int operand = X; operand <= Y; operand++)
        CHECK(ANeuralNetworksModel_addOperand(model, operand == ACTIVATION ? &integer : &vector));
    CHECK(ANeuralNetworksModel_setOperandValue(model, ADDEND, addend, sizeof addend));
    CHECK(ANeuralNetworksModel_setOperandValue(model, ACTIVATION, &activation, sizeof activation));
    const uint32_t inputs[] = {X, ADDEND, ACTIVATION}, outputs[] = {Y};
    CHECK(ANeuralNetworksModel_addOperation(model, ANEURALNETWORKS_ADD, 3, inputs, 1, outputs));
    CHECK(ANeuralNetworksModel_identifyInputsAndOutputs(model, 1, inputs, 1, outputs));
    CHECK(ANeuralNetworksModel_finish(model));

    ANeuralNetworksCompilation* compilation;
    CHECK(ANeuralNetworksCompilation_create(model, &compilation));
    CHECK(ANeuralNetworksCompilation_finish(compilation));

    float x[] = {1, 2, 3}, y[3];
    ANeuralNetworksExecution* execution;
    CHECK(ANeuralNetworksExecution_create(compilation, &execution));
    CHECK(ANeuralNetworksExecution_setInput(execution, 0, NULL, x, sizeof x));
    CHECK(ANeuralNetworksExecution_setOutput(execution, 0, NULL, y, sizeof y));
    CHECK(ANeuralNetworksExecution_compute(execution));
    printf("%g %g %g\n", y[0], y[1], y[2]);

    ANeuralNetworksExecution_free(execution);
    ANeuralNetworksCompilation_free(compilation);
    ANeuralNetworksModel_free(model);
}
