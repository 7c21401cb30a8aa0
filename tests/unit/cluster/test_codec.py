import json
from datetime import UTC, datetime

import pytest

from aenv_core.catalog.sandboxes import DisownedError
from aenv_core.cluster.codec import decode, encode
from aenv_core.model import errors
from aenv_core.model.network import Egress
from aenv_core.model.recipe import Copy, FromImage, FromTemplate, Recipe, RegistryLogin, SetEnv
from aenv_core.model.sandbox import Pause, SandboxRequest, Tier


def crossed(value):
    return decode(json.loads(json.dumps(encode(value))))


@pytest.mark.parametrize(
    "value",
    [
        Recipe(FromTemplate("same"), [Copy("ab", "a", "b"), SetEnv([("A", "\udcff\0")])]),
        Recipe(FromImage("same", RegistryLogin("user", "password"))),
        SandboxRequest("list", 1.5, {"dict": "tuple"}, egress=Egress(deny=("10.0.0.0/8",))),
        (Pause(Tier.STORE, datetime.now(UTC)), [None, True, {}]),
    ],
)
def test_a_value_keeps_its_types(value):
    assert (crossed(value), repr(crossed(value))) == (value, repr(value))


def test_an_error_keeps_its_kind_and_its_words():
    for error in (errors.SandboxPausedError("id"), errors.QuotaError("full")):
        assert (type(crossed(error)), str(crossed(error))) == (type(error), str(error))
    private = crossed(DisownedError("id"))
    assert (type(private), private.sandbox_id) == (errors.SandboxNotFoundError, "id")


def test_a_newer_field_matters_only_where_it_is_used():
    name, fields = json.loads(json.dumps(encode(FromImage("image"))))
    assert fields == {"reference": "image"}
    with pytest.raises(errors.UnsupportedError, match="upgrade"):
        decode([name, fields | {"newer": 1}])
