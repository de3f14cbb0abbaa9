"""Several runs in one launch. The argument is a JSON list of [environment, flags, exit status]."""

import json
import os
import sys
from unittest.mock import patch

from plsc.checkpoint import saving
from plsc.commands import run

saving.PART_BYTES = 500
for environment, flags, status in json.loads(sys.argv[1]):
    with patch.dict(os.environ, environment):
        assert (
            run("train", [word.replace("{rank}", os.environ["PADDLE_TRAINER_ID"]) for word in flags])
            == status
        )
