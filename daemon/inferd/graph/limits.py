"""Bounds on a model, far above any real one, so that a hostile or damaged file is refused quickly."""

#: This limits a model file, and each file beside it that it names.
MAX_FILE_BYTES = 16 * 2**30
MAX_RANK = 16
#: This limits one tensor, also one that a request's shapes or values make.
MAX_ELEMENTS = 2**32
#: This limits the nodes that reading one method makes, including those of bodies and expanded functions.
MAX_NODES = 1_000_000
#: This limits how deep branches, loops and function calls lie inside each other.
MAX_NESTING = 32
#: A longer name of a node or a tensor is cut, since one node of a file may become thousands.
MAX_NAME_LENGTH = 200
