"""What a pack of format 1 says, as a function of its records and terms alone.

`verify` runs this code on old packs and compares the result, so no rule or word here may change. Other rules or
words are a new format, in a package beside this one. For the same reason it has its own record types and its own
formatting, and reads neither the clock nor the report's templates.
"""
