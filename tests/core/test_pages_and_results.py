"""Control characters on pages, and reading a result back."""

import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tiny

import claimcard as cc

ODD = "\x1b[2J\x00\x08\x9b\u202e\u2067"
SCAN = Path(__file__).parent.parent / "formats" / "results-1" / "scan.json"


@pytest.mark.draws
def test_no_page_or_figure_holds_a_raw_control_character(tmp_path):
    base = tiny.paired(30)
    values = [f"{ODD}{code}" for code in base.concept.codes]
    sides = {ODD: [f"{ODD}{pair % 2}" for pair in base.pair.codes]}
    examples = cc.Examples(base.inputs, values, pair=base.pair.codes, by=sides, name=ODD)
    card = cc.audit(tiny.formula(lambda state: state[:, 0] + state[:, 1]), examples)
    states = {ODD: base.inputs.items}
    card.save(tmp_path, figures=True)
    for result in (cc.view(states, examples, methods=["pca"]), cc.compare(states, states)):
        result.save(tmp_path)
    pages = [path.read_text(encoding="utf-8") for path in tmp_path.glob("*.html")]
    for page in (*pages, card._repr_html_()):
        assert not set(page) & set(ODD.replace("[2J", ""))
        assert r"\x1b[2J\x00\x08\x9b\u202e\u2067" in page
        for figure in re.findall(r'svg\+xml;base64,([^"]+)', page.replace("&#43;", "+")):
            ElementTree.fromstring(base64.b64decode(figure))


def test_a_result_is_read_from_the_folder_that_it_was_saved_in(tmp_path):
    with pytest.raises(cc.InputError, match="holds no result"):
        cc.load_result(tmp_path)
    scan = cc.load_result(SCAN)
    scan.save(tmp_path)
    assert cc.load_result(tmp_path) == cc.load_result(str(tmp_path)) == scan
    states = np.random.default_rng(0).normal(size=(20, 3))
    cc.compare(states, states).save(tmp_path)
    with pytest.raises(cc.InputError, match=r"'scan\.json', 'comparison\.json'"):
        cc.load_result(tmp_path)
