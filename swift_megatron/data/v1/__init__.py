"""Format 1 of the prepared data, faults included. Nothing is trained on it, and it must never be corrected.

A checkpoint of that format records only a digest of its tokens. Making those tokens again is the one way to tell data
that a user changed from data that is now tokenised differently. It shares the rules that have not changed
with the current format, so a correction to one of those needs an override here.
"""
