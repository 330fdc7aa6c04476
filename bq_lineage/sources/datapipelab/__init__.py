"""Read runs from datapipelab pipeline configs."""
