"""A picture in, labels or boxes out. Only `pictures`, `picture_files`, `jpeg` and `drawing` load Pillow."""
