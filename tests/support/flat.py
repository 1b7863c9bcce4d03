"""Writes FlatBuffers tables from dictionaries, for the files that no current exporter makes."""

import flatbuffers
import numpy as np


def flatbuffer(root, identifier):
    """A table maps slots to: a NumPy scalar or array, a string, a table, or a list of tables."""
    builder = flatbuffers.Builder()
    builder.Finish(_write(builder, root), identifier)
    return bytes(builder.Output())


def _write(builder, value):
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value.ravel())
    if isinstance(value, list):
        offsets = [_write(builder, table) for table in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    offsets = {slot: _write(builder, field) for slot, field in value.items() if not isinstance(field, np.generic)}
    builder.StartObject(max(value, default=0) + 1)
    for slot, field in value.items():
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        else:
            getattr(builder, f"Prepend{field.dtype.name.capitalize()}Slot")(slot, field.item(), None)
    return builder.EndObject()
