filegroup(name = "headers")
