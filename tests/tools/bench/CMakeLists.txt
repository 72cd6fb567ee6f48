turnout_pytest(bench test_bench.py)
