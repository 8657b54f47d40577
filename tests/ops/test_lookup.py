import numpy as np
import pytest

from nnservice import errors
from nnservice.model import Op
from nnservice.ops.farmhash import fingerprint64
from tests.ops.support import ALL, FLOAT32, FLOATS, INT32, LATE, QUANT8, Variant, build, check, real, single_op

TABLE = np.arange(12).reshape(3, 2, 2)
SPARSE_WITHOUT_OFFSET, DENSE, SPARSE = 1, 2, 3


@pytest.mark.parametrize("variant", [*ALL, INT32], ids=str)
def test_an_embedding_is_the_row_at_each_index(client, variant):
    check(client, Op.EMBEDDING_LOOKUP, variant, [2, 0, 2], real(TABLE), gives=real([TABLE[2], TABLE[0], TABLE[2]]))


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_outside_the_table_fails(client, index):
    with pytest.raises(errors.InvalidArgument, match=f"holds {index} at index 1, but 'table' has rows 0 to 2"):
        single_op(client, Op.EMBEDDING_LOOKUP, LATE, [0, index], real(TABLE))


@pytest.mark.parametrize("variant", [FLOAT32, LATE, INT32, QUANT8.quantized(0.5, 0)], ids=str)
def test_a_hashtable_miss_gives_zeros(client, variant):
    keys, lookups, zeros = [-(2**31), 7, 2**31 - 2], [2**31 - 2, 8, -(2**31), 2**31 - 1], np.zeros((2, 2))

    gives = [real([TABLE[2], zeros, TABLE[0], zeros]), real([1, 0, 1, 0], variant=Variant("hits", np.uint8, 1.0))]
    check(client, Op.HASHTABLE_LOOKUP, variant, lookups, keys, real(TABLE), gives=gives)


def test_keys_out_of_order_are_refused(client):
    with pytest.raises(errors.InvalidArgument, match="holds 9 before 3 at index 1"):
        single_op(client, Op.HASHTABLE_LOOKUP, FLOAT32, [3], [1, 9, 3], real(TABLE))


# From Google's FarmHash library, for the bytes 0, 1, 2...: each end of every range of lengths with code of its own.
FINGERPRINTS = {
    5: 0xB4BFA9E87732C149,
    8: 0xAD5A13E1E8E93B98,
    16: 0x0EFD25A0A34156D4,
    17: 0xBBB6A6F8F20D1F1C,
    32: 0x1A9D8199972CDF49,
    33: 0xE8756EC1CB75524E,
    64: 0xF58504BB53DECC4B,
    65: 0xC6A3282C3E793DBE,
    128: 0x1C484C95F0EA5DD3,
    200: 0x074C7FCC26D66FB3,
}


@pytest.mark.parametrize("length", FINGERPRINTS)
def test_the_hash_is_farmhashs_fingerprint(length):
    assert fingerprint64(np.tile(np.arange(length, dtype=np.uint8), (2, 1))).tolist() == [FINGERPRINTS[length]] * 2


@pytest.mark.parametrize("variant", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("weights", "kind", "expected"),
    [
        (None, DENSE, [1, 0, 1, 1, 0, 1]),
        ([-1, 0.25, 2], DENSE, [1, 0, 0, 1, 0, 0]),
        (None, SPARSE_WITHOUT_OFFSET, [0b10, 0b11, 0b01]),
        (None, SPARSE, [0b10, 4 + 0b11, 8 + 0b01]),
    ],
)
def test_a_projection_is_the_signs_of_summed_hashes(client, variant, weights, kind, expected):
    """The bits were worked out with the same library."""
    seeds, x = real([[0.125, -0.5], [2, 0.75], [-3, 1.5]]), [[1, 2, 3], [40, 50, 60], [-7, 8, 900]]

    check(
        client,
        Op.LSH_PROJECTION,
        variant,
        seeds,
        x,
        weights and real(weights),
        kind,
        gives=real(expected, variant=INT32),
    )


@pytest.mark.parametrize("variant", FLOATS, ids=str)
def test_samples_follow_the_softmax_of_each_row(client, variant):
    logits = [[*np.log([1, 2, 5]), -np.inf], [1000, np.nan, 0, 1000]]

    (samples,) = single_op(client, Op.RANDOM_MULTINOMIAL, variant, real(logits), 20_000, [37, -42])

    shares = np.array([np.bincount(row, minlength=4) / 20_000 for row in samples])
    np.testing.assert_allclose(shares, [[1 / 8, 2 / 8, 5 / 8, 0], [0.5, 0, 0, 0.5]], rtol=0.06)


def test_only_zero_seeds_give_fresh_samples(client):
    model, (logits, count, _) = build(Op.RANDOM_MULTINOMIAL, LATE, real([[0, 0]]), 128, [0, 0])

    with client.prepare(model) as prepared:
        runs = [prepared.run([logits, count, np.int32(seeds)]) for seeds in ([0, 1], [0, 1], [1, 0], [0, 0], [0, 0])]

    assert [run["output_0"].tobytes() for run in runs].count(runs[0]["output_0"].tobytes()) == 2
    assert len({run["output_0"].tobytes() for run in runs}) == 4


def test_a_row_with_nothing_to_draw_is_refused(client):
    with pytest.raises(errors.InvalidArgument, match="no finite value in row 1"):
        single_op(client, Op.RANDOM_MULTINOMIAL, FLOAT32, real([[0], [-np.inf]]), 1, [1, 2])
