pytest_plugins = ["tqconf.plugin"]
