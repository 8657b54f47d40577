/* Starts Python inside the calling process, unless that is a Python program already.
 * build.py defines PYTHON_EXECUTABLE and PYTHON_LIBRARY, and appends the exported functions. */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>

static _Atomic bool loaded;
static const char* _Atomic refusal; /* why no call can work in this process */

/* Python is not told of a fork by C, and the child would share the parent's channels to the daemon. */
static void refuse_in_child(void) {
    refusal = "the process was forked after its first NNAPI call; use exec, or fork first";
}

static void start_python(void) {
    if (Py_Version >> 16 != PY_VERSION_HEX >> 16) {
        refusal = "it was built for another version of Python; run `nnservice ndk` with this one";
        return;
    }
    if (Py_IsInitialized()) return;

    /* If the program opened us with RTLD_LOCAL, extension modules would not find Python's symbols. */
    dlopen(PYTHON_LIBRARY, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);

    /* An isolated Python leaves the program's locale and streams alone, and ignores PYTHONHOME and PYTHONPATH. */
    PyPreConfig early;
    PyPreConfig_InitIsolatedConfig(&early);
    early.utf8_mode = 1;
    PyConfig config;
    PyConfig_InitIsolatedConfig(&config);
    config.isolated = 0;
    config.user_site_directory = 1; /* for `pip install --user` */
    PyStatus status = Py_PreInitialize(&early);
    if (!PyStatus_Exception(status)) status = PyConfig_SetBytesString(&config, &config.executable, PYTHON_EXECUTABLE);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    if (PyStatus_Exception(status)) {
        refusal = "the Python that built it does not start; run `nnservice ndk` again";
        return;
    }

    /* The first import of `signal` takes over SIGINT, and then Ctrl-C would not end the program. */
    struct sigaction interrupt;
    sigaction(SIGINT, NULL, &interrupt);
    PyRun_SimpleString("import signal");
    sigaction(SIGINT, &interrupt, NULL);

    pthread_atfork(NULL, NULL, refuse_in_child);
    PyEval_SaveThread();
}

static void load_nnservice(void) {
    PyGILState_STATE gil = PyGILState_Ensure();
    /* On Python 3.11, cffi's start uses this type's version tag as a lock, and spins forever unless the tag is 0.
     * In a program that has imported PyTorch it is not. */
    PyType_Modified(&PyCapsule_Type);
    if (cffi_start_python() != 0) refusal = "cannot load nnservice[ndk] into this Python";
    PyGILState_Release(gil);
    loaded = true;
}

/* Without this check, cffi answers every call after a failed start with 0, which is NO_ERROR. */
static bool python_is_ready(void) {
    static pthread_once_t starting = PTHREAD_ONCE_INIT, loading = PTHREAD_ONCE_INIT;
    pthread_once(&starting, start_python);
    if (!loaded && !refusal) {
        /* The caller may hold the GIL, which another thread that is loading would need. */
        PyGILState_STATE gil = PyGILState_Ensure();
        Py_BEGIN_ALLOW_THREADS
        pthread_once(&loading, load_nnservice);
        Py_END_ALLOW_THREADS
        PyGILState_Release(gil);
    }
    if (refusal) fprintf(stderr, "libneuralnetworks.so: %s\n", refusal);
    return !refusal;
}
