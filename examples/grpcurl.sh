#!/bin/sh
# Runs a model from --models on the float32 vector [1, 2, 3]. The daemon's reflection tells grpcurl the messages.
#
#     grpcurl.sh HOST:PORT|unix:///PATH MODEL
#
# Tensor bytes are little-endian, and base64 in JSON. `base64 -d | od -f` reads an output's.
exec grpcurl -plaintext -d @ "${1:?give a target}" nnservice.v1.NeuralNetworks/Execute <<EOF
{"model": "${2:?give a model}", "inputs": [{"shape": [3], "data": "AACAPwAAAEAAAEBA"}]}
EOF
