turnout_library(scheduler
    SOURCES kv_budget.cc kv_pages.cc page_pool.cc placement.cc prefix_tree.cc scheduler.cc
    DEPS absl::hash)
