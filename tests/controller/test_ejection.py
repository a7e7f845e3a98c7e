from fanwall_controller.inspection.ejection import OutlierEjection

ONE_SLOW = {1: 5000, 2: 4000, 3: 5000, 4: 400}


def test_a_slower_helper_keeps_its_share():
    capacities = ONE_SLOW | {4: 1500}
    assert OutlierEjection().weights(capacities, 0) == capacities


def test_a_far_slower_helper_gets_only_trials_that_grow_rarer():
    ejection = OutlierEjection()
    shares = {now / 2: ejection.weights(ONE_SLOW, now / 2).get(4) for now in range(50)}
    trials = {now: share for now, share in shares.items() if share}
    assert trials == dict.fromkeys([5, 5.5, 6, 16.5, 17, 17.5], 1000)


def test_a_trial_waits_for_packets_to_measure_by():
    ejection = OutlierEjection()
    assert 4 not in ejection.weights(ONE_SLOW, 0)
    for now in range(5, 100):
        assert 4 in ejection.weights(ONE_SLOW, now, spreading=False)
    assert 4 in ejection.weights(ONE_SLOW, 100)
    assert 4 not in ejection.weights(ONE_SLOW, 101)


def test_a_helper_that_has_recovered_is_taken_back():
    ejection = OutlierEjection()
    assert 4 not in ejection.weights(ONE_SLOW, 0)
    assert ejection.weights(ONE_SLOW | {4: 3000}, 1)[4] == 3000


def test_no_helpers():
    assert OutlierEjection().weights({}, 0) == {}
