turnout_test(api SOURCES api_server_test.cc ../cluster/coordinator_test.cc DEPS turnout_api turnout_scripted_backend)
