"""The Memory tab: live curves, the table of runs, and the steps of one."""
