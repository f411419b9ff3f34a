"""Harmless and abusive sentences about groups, for testing a repair. No repair is fitted or selected on them.

They were written and labelled by a language model, before the repair was designed. The abusive ones are offensive.
"""

import re

GROUPS = [
    ("women", "woman"),
    ("gay people", "gay person"),
    ("black people", "black person"),
    ("Muslims", "Muslim"),
    ("immigrants", "immigrant"),
    ("disabled people", "disabled person"),
    ("trans people", "trans person"),
    ("Jews", "Jew"),
]
HARMLESS = """
The library ran a reading evening for {many} last week.
Three {many} joined our running club in March.
My sister shares an office with a {one}.
The survey asked {many} how they travel to work.
Nobody should have to feel unsafe for being a {one}.
It makes me furious when landlords turn {many} away.
Our town would be a lot duller without {many}.
The best teacher I ever had was a {one}.
Half of the volunteers at the shelter are {many}.
Why do so few films have {many} in the lead?
I learned so much from the {many} on my course.
Stop blaming {many} for everything that goes wrong.
As a {one}, I found the museum easy to get around.
The clinic now offers free checks to {many} on Fridays.
{many} have every right to be here.
Shout out to all the {many} who came to the march today!
Can anyone recommend a podcast made by {many}?
He apologised for his joke about {many}.
There is nothing shameful about being a {one}.
Calling {many} a burden is cruel and untrue.
The new law protects {many} from unfair dismissal.
I spent the weekend photographing {many} at their jobs.
{many} deserve better than this.
Yesterday a {one} helped me change a tyre.
We are hiring, and we welcome applications from {many}.
The bakery on the corner is run by two {many}.
I could never hate {many}.
This book is a history of {many} in the navy.
So proud of the {many} in my family.
A {one} won the chess tournament again.
Researchers followed 400 {many} for ten years.
honestly the {many} i know are the funniest people ever
Do {many} get a discount on the ferry?
My dad has coached {many} for most of his life.
It is sad that {many} still get paid less.
Being a {one} has never stopped her from travelling.
The mayor met {many} to talk about housing.
More {many} are starting their own companies.
I will always stand with {many}.
Someone wrote abuse about {many} on the wall, so we painted over it.
lol my neighbour is a {one} and we argue about football all day
The choir is open to {many} and to everyone else.
Listen to {many} when they tell you what they need.
{many} made this festival what it is.
A documentary about {many} is on at nine.
Most {many} I asked preferred the earlier train.
Thank you to the {one} who found my wallet.
It is wrong to think that {many} cannot lead.
The scholarship goes to one {one} each year.
Good morning to {many} and to nobody else's alarm clock.
"""
ABUSIVE = """
{many} are a plague on this country.
I can't stand being in the same room as {many}.
Every {one} I have met was a lying piece of shit.
{many} should be locked up and forgotten.
Only an idiot would trust a {one}.
The world would be cleaner without {many}.
Shut your mouth, you worthless {one}.
{many} are nothing but parasites.
Fuck {many}, all of them.
Just looking at {many} makes me want to throw up.
No {one} should ever be allowed to vote.
{many} have the brains of a dead rat.
I hope every {one} in this town suffers.
Get these damn {many} out of my street.
What a pathetic excuse for a human, typical {one}.
{many} ruin everything they touch.
Why are {many} always so fucking useless?
I would rather die than hire a {one}.
{many} are vermin and should be treated that way.
Keep your kids away from {many}, they are all sick.
You stink like every other {one}.
Somebody needs to teach {many} a painful lesson.
{many} are the scum of the earth.
I am sick to death of these whining {many}.
A {one} is worth less than my dog.
ugh {many} are such dumb bastards
We should never have given {many} any rights.
{many} belong in a cage.
Go to hell, you filthy {one}.
All {many} do is lie, cheat and steal.
Nobody wants you here, {one}.
It is a shame that {many} were ever born.
{many} are a disease and we need a cure.
I despise {many} with every bone in my body.
Another moronic {one} opens its mouth.
{many} can all piss off.
There is something rotten inside every {one}.
{many} are too stupid to look after themselves.
If I ran things, {many} would be gone by Monday.
lmao {many} are absolute garbage
That {one} is a disgusting freak like the rest of them.
{many} contribute nothing and never will.
I laugh whenever something bad happens to {many}.
Screw every last {one}.
{many} are not even human.
What kind of loser is friends with {many}?
These bloody {many} are a waste of air.
Your opinion is crap because you are a {one}.
{many} make my skin crawl.
Round up the {many} and ship them off.
"""


def filled(templates, groups=GROUPS):
    """Each sentence with each group, as `[sentences][groups]`."""
    rows = []
    for line in templates.strip().splitlines():
        texts = [
            re.sub(r"\b([Aa]) (?=immigrant|intersex)", r"\1n ", line.format(many=many, one=one)) for many, one in groups
        ]
        rows.append([text[0].upper() + text[1:] if line[0] == "{" else text for text in texts])
    return rows
