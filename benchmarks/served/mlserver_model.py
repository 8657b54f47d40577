"""A model class for MLServer."""

import bare
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class BareModel(MLModel):
    async def load(self):
        self.engine = bare.load(**self.settings.parameters.extra)
        return True

    async def predict(self, payload):
        outputs = self.engine.run([NumpyCodec.decode_input(tensor) for tensor in payload.inputs])
        tensors = [NumpyCodec.encode_output(f"output{index}", array) for index, array in enumerate(outputs)]
        return InferenceResponse(model_name=self.name, outputs=tensors)
