"""A picture in, labels or boxes out. Only `pictures` and `drawing` load Pillow."""
