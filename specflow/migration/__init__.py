"""Carry a store of format 1, which releases 081a037 and 66dadaf wrote, over to today's keys.

Nothing outside this package knows those releases' keys or faults.

    format_1.py  finds what they stored for a stage of today's plan
    faults.py    says whether that is known to be wrong
    moves.py     links the rest under today's key
"""
