"""Parquet files with embedded images, clips or sound, as the Hugging Face Hub stores a dataset.

listing   finds the files and their splits, and offers the rows of one split in parts
rows      what each column stands for, and a row made a sample
classes   the class of each row
cells     embedded files and their formats, and arrays
table     one file, read a few rows at a time
"""
