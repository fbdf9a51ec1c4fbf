pytest_plugins = ["servegate.plugin"]
