import numpy as np
import tritonclient.http as triton

client = triton.InferenceServerClient("127.0.0.1:8000")
image = triton.InferInput("image", [1, 8, 8], "FP32").set_data_from_numpy(np.eye(8, dtype=np.float32)[None])
print(client.infer("digits", [image]).as_numpy("probabilities"))
