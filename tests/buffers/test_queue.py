import numpy as np

from covey.buffers.queue import Queue
from covey.experience import OnPolicy

from harness import rollout_of


def orders(rows, epochs, batch_size):
    rollout = rollout_of(np.zeros(rows))
    queue = Queue(OnPolicy(epochs, batch_size))
    queue.add(rollout)
    (batches,) = queue.batches(np.random.default_rng(0))
    assert not list(queue.batches(np.random.default_rng(0)))
    assert queue.example(rollout).order.shape == batches.order.shape
    return batches.order


def test_each_epoch_is_a_new_shuffle_of_every_row():
    first, second = orders(12, epochs=2, batch_size=4).reshape(2, 12)
    assert sorted(first) == sorted(second) == list(range(12))
    assert first.tolist() != second.tolist()


def test_a_remainder_is_filled_up_to_a_whole_minibatch():
    order = orders(65, epochs=1, batch_size=64)
    assert order.shape == (2, 64)
    assert set(order.ravel()) == set(range(65))


def test_a_batch_larger_than_the_rollout_is_the_rollout():
    assert orders(10, epochs=3, batch_size=64).shape == (3, 10)
