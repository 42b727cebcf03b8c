def test_cell(result, baseline):
    assert result == baseline
