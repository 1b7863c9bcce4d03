"""The full-size models of the benchmarks, which are made on first use."""

from pathlib import Path

FOLDER = Path(__file__).parents[1] / "build" / "models"


def exported(name: str) -> Path:
    if not (path := FOLDER / name).exists():
        from networks import export

        FOLDER.mkdir(parents=True, exist_ok=True)
        export(path.stem, path)
    return path
