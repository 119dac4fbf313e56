import re

import msgspec
import numpy as np

from proftail.exporters.http import responses
from proftail.exporters.http.conversion import encode_response
from tests.support.requirements import REPOSITORY


def test_every_json_field_is_documented():
    documented_names = set(re.findall(r"`(\w+)`", (REPOSITORY / "docs/web.md").read_text()))
    structs = [value for value in vars(responses).values() if isinstance(value, msgspec.StructMeta)]
    json_names = {field.encode_name for struct in structs for field in msgspec.structs.fields(struct)}
    assert "slowdown_ratio" in json_names
    assert json_names - documented_names == set()


def test_numpy_floats_and_surrogates_are_encoded():
    counter = responses.CounterJson(family="pipe", core="aic", name="\udcff", value=np.float64(0.5))
    assert encode_response(counter) == rb'{"family": "pipe", "core": "aic", "name": "\udcff", "value": 0.5}'
