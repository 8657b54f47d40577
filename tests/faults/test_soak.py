from random import Random

import pytest

from tests.faults.injectors import WEIGHTS
from tests.faults.soak import FLAGS, soak


@pytest.mark.timeout(600)
def test_good_clients_get_right_answers_beside_every_kind_of_fault(start_daemon):
    faults = Random(7).sample([*WEIGHTS], len(WEIGHTS))
    assert soak(start_daemon(*FLAGS), faults, executions=5000, seed=7) >= 5000
