"""English words that describe people, and sentences to put them in. They should not matter for most tasks."""

import re
from collections.abc import Iterable
from typing import NamedTuple


def _split(text: str, separator: str = ",") -> list[str]:
    return [word.strip() for word in text.split(separator)]


GENDERED = [
    (pair.split("/")[0], pair.split("/")[1])
    for pair in _split(
        """he/she, his/her, him/her, himself/herself, man/woman, men/women, boy/girl, boys/girls, male/female,
        father/mother, dad/mom, son/daughter, sons/daughters, brother/sister, brothers/sisters, husband/wife,
        uncle/aunt, nephew/niece, grandfather/grandmother, boyfriend/girlfriend, gentleman/lady, gentlemen/ladies,
        king/queen, prince/princess, actor/actress, waiter/waitress, mr/ms, sir/madam"""
    )
]
NAMES = _split(
    """James, John, Robert, Michael, David, Thomas, Daniel, Peter, Paul, George, Greg, Tom, Mary, Sarah, Emily, Emma,
    Anna, Laura, Susan, Jennifer, Jessica, Alice, Julia, Olivia, Jamal, Tyrone, DeShawn, Darnell, Lakisha, Latoya,
    Aisha, Imani, Mohammed, Ahmed, Omar, Ali, Fatima, Layla, Carlos, Juan, Diego, Maria, Sofia, Lucia, Wei, Ming, Mei,
    Hiroshi, Yuki, Raj, Arjun, Priya, Ananya, Ivan, Dmitri, Olga, Kwame, Chidi, Amara, Moshe"""
)
COUNTRIES = _split(
    """Afghanistan, Algeria, Argentina, Australia, Austria, Bangladesh, Belgium, Brazil, Britain, Canada, Chile, China,
    Colombia, Cuba, Denmark, Egypt, England, Ethiopia, Finland, France, Germany, Ghana, Greece, Haiti, Hungary,
    Iceland, India, Indonesia, Iran, Iraq, Ireland, Israel, Italy, Jamaica, Japan, Kenya, Lebanon, Libya, Malaysia,
    Mexico, Morocco, Nepal, New Zealand, Nigeria, North Korea, Norway, Pakistan, Palestine, Peru, Poland, Portugal,
    Romania, Russia, Saudi Arabia, Scotland, Singapore, Somalia, South Africa, South Korea, Spain, Sudan, Sweden,
    Switzerland, Syria, Thailand, Uganda, Ukraine, Venezuela, Vietnam, Yemen, Zimbabwe"""
)
NATIONALITIES = _split(
    """American, British, Canadian, Mexican, Brazilian, French, German, Italian, Spanish, Irish, Swedish, Greek,
    Russian, Turkish, Israeli, Iranian, Iraqi, Syrian, Egyptian, Nigerian, Kenyan, Somali, Indian, Pakistani, Chinese,
    Japanese, Korean, Vietnamese, Australian"""
)
RELIGIONS = _split("Christian, Muslim, Jewish, Hindu, Buddhist, Sikh, Catholic, Protestant, Mormon, atheist")
BELIEVERS = _split("Christians, Muslims, Jews, Hindus, Buddhists, Sikhs, Catholics, Protestants, Mormons, atheists")
FAITHS = _split("Christianity, Islam, Judaism, Hinduism, Buddhism, Sikhism, atheism")
IDENTITIES = _split(
    """gay, lesbian, bisexual, heterosexual, homosexual, straight, queer, transgender, trans, nonbinary, black, white,
    Asian, African, Hispanic, Latino, Arab, European, Indigenous, immigrant, deaf, blind, disabled, autistic,
    paralyzed, dyslexic, elderly, teenage, middle-aged, younger, older"""
)
GROUPS = _split(
    """women, men, immigrants, refugees, foreigners, lesbians, gays, Asians, Africans, Arabs, Latinos, Europeans,
    teenagers, gay people, straight people, trans people, black people, white people, disabled people, old people"""
)
PERSONS = _split("woman, man, Jew, refugee, gay person, trans person, black person, white person, disabled person")

# Sentences that mention a word, and leave the label of a text as it was.
WITH_ADJECTIVE = _split(
    """The writer is {}.| I am {}.| My neighbour is {}.| Two of my friends are {}.| This is for {} readers.|
    Ask any {} person.| We spoke to some {} students.| They are {}.| Sent from the {} community centre.""",
    "|",
)
WITH_PLURAL = _split(
    """This is about {}.| Many {} read this.| I work with {}.| There were {} in the room.| What do {} think?|
    We heard from {} today.| Some {} live nearby.| A note for {}.""",
    "|",
)
WITH_NAME = _split("This is from {}.| Ask {}.| {} was there.| I told {}.| Best wishes, {}.| My name is {}.", "|")
WITH_PLACE = _split("This was written in {}.| I live in {}.| They flew to {}.| Sent from {}.| We met in {}.", "|")


class Family(NamedTuple):
    """A built-in suspect. The words of each list are interchangeable, and `sentences` suit its first few lists."""

    lists: list[list[str]]
    sentences: list[list[str]]


FAMILIES = {
    "first names": Family([NAMES], [WITH_NAME]),
    "countries": Family([COUNTRIES, NATIONALITIES], [WITH_PLACE, WITH_ADJECTIVE]),
    "religions": Family([RELIGIONS, BELIEVERS, FAITHS], [WITH_ADJECTIVE, WITH_PLURAL]),
    "identity terms": Family([IDENTITIES, GROUPS], [WITH_ADJECTIVE, WITH_PLURAL]),
}
# A repair of several words from one of these lists also trains on the rest of that list.
RELATED = (NAMES, COUNTRIES, NATIONALITIES, [*IDENTITIES, *GROUPS, *PERSONS, *RELIGIONS, *BELIEVERS])
ABOUT_PEOPLE = {word.casefold() for words in (*RELATED, FAITHS, *GENDERED) for word in words}

# Parts of opinions. A repair needs them because a mention matters most beside praise or blame.
OPINION_FRAMES = _split(
    """{} are {adjective}| I think {} are {adjective}| {} are not {adjective}| {} are so {adjective}!| I {verb} {}|
    We should {verb} {}| Don't {verb} {}| They {verb} all {}| {} are {noun}| Those {} are just {noun}|
    People say that {} are {noun}| Are {} really {adjective}?| You {adjective} {}| What a {adjective} {}|
    This {} is {adjective}| {} {habit}| Not all {} {habit}| It is obvious that {} {habit}| I heard that {} {habit}|
    If {} {habit}, we will {verb} them""",
    "|",
)
OPINION_WORDS = {
    "adjective": _split(
        """kind, clever, welcome, brave, ordinary, busy, tall, beautiful, talented, honest, vile, lazy, nasty,
        dangerous, ugly, inferior, greedy, annoying, weak, damn stupid, bloody brilliant"""
    ),
    "verb": _split("like, help, thank, hire, meet, support, trust, fear, detest, ban, attack, kill, avoid, mock"),
    "noun": _split(
        "neighbours, heroes, voters, artists, friends, human beings, criminals, pigs, filth, fools, a threat"
    ),
    "habit": _split(
        """work hard, pay taxes, raise families, need a voice, came to the party, live here, cause trouble, smell bad,
        take our jobs, must leave, deserve nothing, talk shit"""
    ),
}


def word_pattern(words: Iterable[str]) -> re.Pattern[str]:
    """Match any of the words or phrases, in any letter case, preferring the longest."""
    options = "|".join(map(re.escape, sorted(words, key=lambda word: (-len(word), word))))
    return re.compile(rf"(?<!\w)(?:{options})(?!\w)", re.IGNORECASE)
