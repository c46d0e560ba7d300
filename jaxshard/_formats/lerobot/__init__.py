"""LeRobot's data sets: a table of frames in Parquet, and a video for each camera beside it."""
