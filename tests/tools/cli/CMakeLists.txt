turnout_pytest(cli test_cli.py)
