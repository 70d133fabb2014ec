"""The demo's data: office requests, routed to tools under one long system prompt. All of it is model-written."""

import json
import random
from pathlib import Path

SYSTEM = """You route requests at the front desk of an office. You never answer a request yourself. \
You pick the one tool that handles it, and reply with that call and nothing else.

Tools:
- book_room(day): reserves a meeting room. Use it whenever people need a place to meet, interview or present.
- reset_password(system): restores access to an account. Use it for lockouts, expired passwords and failed logins.
- order_supplies(item): orders stationery and kitchen stock. Use it when something has run out or is running low.
- report_fault(equipment): sends a technician. Use it when equipment is broken, noisy, leaking or will not start.
- request_leave(day): files time off. Use it for holidays, appointments and any other day away from work.
- track_parcel(carrier): looks up a delivery. Use it for any question about a package, shipment or courier.

Rules:
1. Reply with exactly one call, written as tool("argument").
2. Copy the argument from the request, keeping its spelling.
3. Do not greet, explain, apologise or ask questions.
4. A broken device is a fault, even when the request mentions replacing it.
5. Trouble signing in is a password matter, even when the request calls the system broken."""

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
REQUESTS = {
    "book_room": (
        DAYS,
        [
            "I need a meeting room on {}.",
            "Can you find our team somewhere to meet on {}?",
            "We have interviews on {} and no space for them.",
            "Please reserve a room for {}.",
            "Is there a free room for my presentation on {}?",
            "Clients visit on {}, so we need a place to talk.",
        ],
    ),
    "reset_password": (
        ["email", "payroll", "wiki", "VPN", "calendar", "intranet"],
        [
            "I'm locked out of {}.",
            "My {} password has expired.",
            "I forgot my login for {}.",
            "Why can't I sign in to {}?",
            "The {} keeps rejecting my password.",
            "Help, I lost access to my {} account.",
        ],
    ),
    "order_supplies": (
        ["pens", "paper", "coffee", "staples", "notebooks", "tea"],
        [
            "We're out of {}.",
            "Could you order more {}?",
            "The cupboard is running low on {}.",
            "There's no {} left on our floor.",
            "Please buy some {} for the team.",
            "Someone used the last of the {}.",
        ],
    ),
    "report_fault": (
        ["printer", "projector", "heater", "lift", "fridge", "scanner"],
        [
            "The {} is broken.",
            "Our {} makes a terrible noise.",
            "Can someone fix the {}?",
            "The {} won't turn on.",
            "Something is wrong with the {} again.",
            "The {} stopped working this morning.",
        ],
    ),
    "request_leave": (
        DAYS,
        [
            "I'd like {} off.",
            "I won't be at work on {}.",
            "Please book {} as a holiday for me.",
            "I see the dentist on {} and will be away.",
            "Can I take leave on {}?",
            "I'm staying home on {} for a family event.",
        ],
    ),
    "track_parcel": (
        ["DHL", "UPS", "FedEx", "DPD", "GLS"],
        [
            "Where is my {} package?",
            "Has the {} delivery come yet?",
            "I'm waiting for a shipment from {}.",
            "When does the {} courier arrive?",
            "My {} parcel is late.",
            "Did {} drop off a box for me?",
        ],
    ),
}

# Neither the wording nor the argument of these is in the training data.
UNSEEN = {
    "Six of us need a room for a workshop on Saturday.": 'book_room("Saturday")',
    "Jira says my password is wrong.": 'reset_password("Jira")',
    "We have run out of envelopes again.": 'order_supplies("envelopes")',
    "The dishwasher is leaking all over the floor.": 'report_fault("dishwasher")',
    "I want to take Sunday off for a wedding.": 'request_leave("Sunday")',
    "Any news on the package that USPS was bringing?": 'track_parcel("USPS")',
}


def ask(request: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": request}]


def write(path: Path) -> None:
    rows = [
        {"messages": [*ask(wording.format(argument)), {"role": "assistant", "content": f'{tool}("{argument}")'}]}
        for tool, (arguments, wordings) in REQUESTS.items()
        for wording in wordings
        for argument in arguments
    ]
    random.Random(0).shuffle(rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
