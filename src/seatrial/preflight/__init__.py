"""Will a kernel or a model load and fit on a device that is not here?"""
