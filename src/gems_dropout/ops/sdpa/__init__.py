"""The planners of aten's attention ops, on the mask of the backend that stock would run."""
