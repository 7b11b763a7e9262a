def test_the_loss_is_measured_against_the_plain_cache(run, bigcode):
    plain, int8, fp8 = run("kv_cache_loss", bigcode, "--tokens 40")
    assert [row["kv_cache_dtype"] for row in (plain, int8, fp8)] == ["auto", "int8", "fp8"]
    assert plain["positions"] == "0 to 39"
    assert 0 == plain["KL x 1000"] < int8["KL x 1000"] < fp8["KL x 1000"]
