import numpy as np

import inferd

model = inferd.Model("examples/models/digits.onnx")
print(model.inputs())

image = np.zeros((1, 8, 8), np.float32)
image[0, :, 3:5] = 1
print(model.run(image)["digit"])
