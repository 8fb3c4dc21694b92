"""Running a small traced function in NumPy, where one jitted call would cost more than all its arithmetic."""
