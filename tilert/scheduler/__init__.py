"""From a Graph to a Plan, as a pure function. Workers import `plan` alone."""
