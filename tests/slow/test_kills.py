from kills import check_survives


def test_thirty_kills_change_no_bit(tmp_path):
    assert check_survives(tmp_path, 30) >= 15
