turnout_test(scheduler SOURCES scheduler_test.cc simulation_test.cc DEPS turnout_scheduler)
