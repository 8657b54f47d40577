"""Android's NNAPI for C programs: `libneuralnetworks.so`, written in Python as a shell on the client.

`build` compiles the library. Inside it, `library` connects each C function to the method that `@export` declares.
"""
