"""The cache of bindings, on a real engine but without a daemon."""

import pytest

from nnservice import engines
from nnservice.memory.pool import Mapping, new_ashmem
from nnservice.memory.sealed import MAIN, SealedFile
from nnservice.v1 import execution_pb2 as ex
from nnservice.worker import cache
from nnservice.worker.binding import Binding
from nnservice.worker.pools import Pool
from tests import graphs
from tests.wire import at


@pytest.fixture
def pool():
    with new_ashmem(1 << 20) as fd:
        return Pool(Mapping(fd, 1 << 20, order="little"), None)


@pytest.fixture
def fill(pool):
    """Put in the binding of a request with two inputs and two outputs at each of these offsets."""
    file = SealedFile.of([graphs.subtract().SerializeToString()])
    session = engines.open_model({MAIN: file}, engines.Options())

    def fill(bindings, places, **fields):
        keys = []
        for place in places:
            size = 2 if fields else 4
            inputs = [at(1, 16 * place + 4 * i, size, 1, **fields) for i in (0, 1)]
            message = ex.Execution(inputs=inputs, outputs=[at(1, 16 * place + 4 * i, 4) for i in (2, 3)])
            keys.append(key := (1, message.SerializeToString()))
            bindings.put(key, Binding(session, key[1], lambda _: pool, 1 << 30))
        return keys

    yield fill
    file.close()


def test_thousands_of_streams_stay_cached_while_requests_that_never_recur_pass_through(fill):
    bindings = cache.BindingCache()
    streams, passing = fill(bindings, range(4000)), []
    for start in range(4000, 14000, 2000):
        assert all(map(bindings.get, streams))
        passing += fill(bindings, range(start, start + 2000))
    assert all(map(bindings.get, streams))
    assert sum(bindings.peek(key) is not None for key in streams + passing) <= cache.MAX_BINDINGS


def test_a_binding_with_private_copies_has_one_user_at_a_time(fill):
    bindings = cache.BindingCache()
    [key] = fill(bindings, [0], type=ex.ELEMENT_TYPE_FLOAT16)
    assert (bindings.get(key) is not None, bindings.get(key)) == (True, None)


def test_a_released_pool_takes_its_bindings_with_it(fill, pool):
    bindings = cache.BindingCache()
    keys = fill(bindings, range(3))
    pool.released = True
    bindings.drop_users(pool)
    assert not any(map(bindings.get, keys + fill(bindings, [4])))
