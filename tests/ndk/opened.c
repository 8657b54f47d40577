/* Opens the library as TensorFlow Lite's NNAPI delegate does, and exits with the result of one call. */
#include <dlfcn.h>

int main(int count, char** words) {
    void *library = dlopen(words[count - 1], RTLD_LAZY | RTLD_LOCAL), *model;
    int result = ((int (*)(void**))dlsym(library, "ANeuralNetworksModel_create"))(&model);
    dlclose(library);
    return result;
}
