import pytest

from covey.runs import migrations, yaml_text
from covey.runs.config import flattened, parse_config

import harness

STORED = sorted(harness.TESTS.glob("stored/format-*/*/config.yaml"))


@pytest.mark.parametrize("path", STORED, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_no_later_option_is_left_to_todays_default(path):
    values = migrations.settings(yaml_text.read_settings(path))
    config = parse_config(values)
    assert flattened(config).keys() <= values.keys()


def test_a_stored_config_goes_on_ignoring_masks_and_a_persons_file_does_not():
    stored = yaml_text.read_settings(harness.TESTS / "stored/format-1/ppo/config.yaml")
    assert parse_config(migrations.settings(stored)).action_mask == "none"
    written = {"algorithm": "ppo", "env": "CartPole-v1", "steps": 100}
    assert parse_config(migrations.settings(written)).action_mask == "auto"
