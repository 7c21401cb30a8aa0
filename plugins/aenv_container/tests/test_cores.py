from aenv_container.cores import plan_moves


def test_the_lighter_of_two_on_a_full_core_moves_to_a_spare_one():
    pins = {"heavy": {0}, "light": {0}, "idle": {0}}
    use = {"heavy": 0.7, "light": 0.3, "idle": 0}
    assert plan_moves({0: 1, 1: 0.4, 2: 0}, pins, use) == {"light": {2}}


def test_a_sandbox_with_a_core_to_itself_stays():
    assert plan_moves({0: 1, 1: 0}, {"busy": {0}, "idle": {0}}, {"busy": 1, "idle": 0}) == {}


def test_a_move_keeps_the_count_of_cores():
    pins = {"wide": {0, 1}, "narrow": {0}}
    use = {"wide": 0.4, "narrow": 0.6}
    assert plan_moves({0: 1, 1: 0, 2: 0.1}, pins, use) == {"wide": {1, 2}}


def test_a_busy_sandbox_leaves_a_core_that_another_worker_has_filled():
    assert plan_moves({0: 1, 1: 0}, {"busy": {0}}, {"busy": 0.5}, taken=[0]) == {"busy": {1}}
