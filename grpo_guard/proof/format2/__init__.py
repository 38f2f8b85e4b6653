"""What a pack of format 2 says, as a function of its records and terms alone.

`verify` runs this code on stored packs and compares the result, so once released, no rule or word here may change.
For the same reason it builds only on the frozen code of format 1, and has its own copy of each rule that it shares
with the live code. Tests hold the two equal, so that a figure has one interval everywhere. Other rules or words are a
new format, in a package beside this one.
"""
