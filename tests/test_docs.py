"""The manual says what the code has."""

import re

import msgspec
import pytest

from inferd.config.loading import config_from, dotted_keys, parse_file
from inferd.config.schema import (
    DEFAULT_DRIVERS,
    Config,
    Defaults,
    ImageSettings,
    ModelSettings,
    SpeechSettings,
    TextSettings,
)
from inferd.graph import limits
from inferd.registry import driver_type
from support import config_page
from support.models import ROOT
from support.operator_page import page

DOCS = ROOT / "docs"


def test_the_page_of_operators_is_current():
    assert (DOCS / "operators.md").read_text() == page(), "run `make docs`"


def test_the_limits_are_stated():
    table = (DOCS / "formats.md").read_text().split("## Limits")[1]
    stated = [int(number.replace(",", "")) for number in re.findall(r"\| ([\d,]+)(?: GiB)? \|", table)]
    assert stated == [
        limits.MAX_FILE_BYTES >> 30,
        limits.MAX_ELEMENTS,
        limits.MAX_RANK,
        limits.MAX_NODES,
        limits.MAX_NESTING,
    ]


def test_the_config_page_is_current_and_has_every_key_of_the_schema():
    text = (DOCS / "config.md").read_text()
    assert text == config_page.page(), "run `make docs`"
    shown = {
        f"{table}.{key}"
        for table, rows in re.findall(r"(?s)## \[(.*?)\]\n(.*?)(?=\n## |$)", text)
        for key in re.findall(r"(?:\n\| |<br>)`(\w+) = ", rows)
    }
    tables = {"image": ImageSettings, "text": TextSettings, "speech": SpeechSettings}
    only_for_a_model = {*ModelSettings.__struct_fields__} - {*Defaults.__struct_fields__, *tables, "options"}
    known = {
        *dotted_keys(),
        *(f"models.NAME.{key}" for key in only_for_a_model),
        *(f"models.NAME.{name}.{key}" for name, table in tables.items() for key in table.__struct_fields__),
    }
    assert shown - known == {"models.NAME.priority", "models.NAME.queue", "models.NAME.options.xnnpack.threads"}
    assert known <= shown


def test_the_values_that_the_config_file_shows_are_the_defaults():
    # The comments on these say that they have another default, or none.
    examples = "face_model|token_file|tls_certificate|tls_key|path|max_temperature|dir|model"
    examples += "|memory_limit|compile_memory|memory_budget"
    text = (ROOT / "config/inferd.toml").read_text().partition("\n#[models.")[0]
    text = text.replace("#[frigate]", "[frigate]").replace("#[wyoming]", "[wyoming]").replace("#listen=", "##")
    uncommented = re.sub(rf"(?m)^#(?!(?:{examples}) =)(?=\w)", "", text)
    shown = config_from([parse_file(uncommented, ROOT / "config/inferd.toml")])
    built_in = msgspec.structs.replace(Config(), drivers=shown.drivers)
    assert msgspec.to_builtins(shown, enc_hook=str) == msgspec.to_builtins(built_in, enc_hook=str)
    assert shown.drivers.keys() == {*DEFAULT_DRIVERS}
    for driver, table in shown.drivers.items():
        options_type = driver_type(driver).options_type
        assert msgspec.convert(table, options_type) == options_type()


def anchors(path):
    return {
        "",
        *(
            re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            for title in re.findall(r"(?m)^#+ (.*)", path.read_text())
        ),
    }


@pytest.mark.parametrize(
    "path", [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))], ids=lambda path: path.name
)
def test_links_lead_somewhere(path):
    for name, anchor in re.findall(r"\]\((?!http:|https:)([^)#]*)#?([^)]*)\)", path.read_text()):
        assert (target := path.parent / name if name else path).exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert {*re.findall(r"\(docs/(.*?)\)", (ROOT / "README.md").read_text())} == {path.name for path in DOCS.iterdir()}
