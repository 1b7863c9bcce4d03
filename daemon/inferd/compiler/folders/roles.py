"""What each input of a text model means."""

from typing import cast, get_args

from inferd.compiler.folders.documents import FolderError
from inferd.graph.model import Signature
from inferd.modelfiles.task_specs import Role

#: BERT's first release had these names.
_ALIASES: dict[str, Role] = {"input_mask": "attention_mask", "segment_ids": "token_type_ids"}


def role_of(name: str) -> Role | None:
    return cast(Role, name) if name in get_args(Role) else _ALIASES.get(name)


def roles_of(signature: Signature) -> tuple[Role, ...]:
    """Raises `FolderError` for an input that a text does not give."""
    roles = list[Role]()
    for port in signature.inputs:
        if not (role := role_of(port.name)):
            raise FolderError(f"nothing says what to give its input {port.name!r:.80}")
        roles.append(role)
    return tuple(roles)
