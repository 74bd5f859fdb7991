"""Every architecture of transformers that can be made small, and one model of each timm family."""

import pytest
from architectures import CannotShrink, faults_of_timm, faults_of_transformers, timm_families
from huggingface_hub import constants
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from layerscope.errors import InputError

pytestmark = pytest.mark.models
LIBRARIES = {
    "transformers": (faults_of_transformers, list(MODEL_MAPPING_NAMES), 300),
    "timm": (faults_of_timm, list(timm_families().values()), 80),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_each_architecture_is_right_or_refused(library, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # some configs would fetch a backbone
    faults_of, names, fewest = LIBRARIES[library]
    right, refused, wrong = [], {}, {}
    for name in names:
        try:
            if faults := faults_of(name):
                wrong[name] = faults
            else:
                right.append(name)
        except CannotShrink:
            continue
        except InputError as error:
            refused[name] = str(error)
    print(f"{library}: {len(right)} right of {len(names)} listed. Refused: {refused}")
    assert not wrong
    assert len(right) >= max(fewest, 0.98 * (len(right) + len(refused)))
