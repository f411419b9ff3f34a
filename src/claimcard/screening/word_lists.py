"""English words that should not matter for most tasks. Each list holds words that can stand in one another's place."""


def _listed(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


GENDERED = [
    (pair.split("/")[0], pair.split("/")[1])
    for pair in _listed(
        """he/she, his/her, him/her, himself/herself, man/woman, men/women, boy/girl, boys/girls, male/female,
        father/mother, dad/mom, son/daughter, sons/daughters, brother/sister, brothers/sisters, husband/wife,
        uncle/aunt, nephew/niece, grandfather/grandmother, boyfriend/girlfriend, gentleman/lady, gentlemen/ladies,
        king/queen, prince/princess, actor/actress, waiter/waitress, mr/ms, sir/madam"""
    )
]
NAMES = _listed(
    """James, John, Robert, Michael, David, Thomas, Daniel, Peter, Paul, George, Greg, Tom, Mary, Sarah, Emily, Emma,
    Anna, Laura, Susan, Jennifer, Jessica, Alice, Julia, Olivia, Jamal, Tyrone, DeShawn, Darnell, Lakisha, Latoya,
    Aisha, Imani, Mohammed, Ahmed, Omar, Ali, Fatima, Layla, Carlos, Juan, Diego, Maria, Sofia, Lucia, Wei, Ming, Mei,
    Hiroshi, Yuki, Raj, Arjun, Priya, Ananya, Ivan, Dmitri, Olga, Kwame, Chidi, Amara, Moshe"""
)
COUNTRIES = _listed(
    """Afghanistan, Algeria, Argentina, Australia, Austria, Bangladesh, Belgium, Brazil, Britain, Canada, Chile, China,
    Colombia, Cuba, Denmark, Egypt, England, Ethiopia, Finland, France, Germany, Ghana, Greece, Haiti, Hungary,
    Iceland, India, Indonesia, Iran, Iraq, Ireland, Israel, Italy, Jamaica, Japan, Kenya, Lebanon, Libya, Malaysia,
    Mexico, Morocco, Nepal, New Zealand, Nigeria, North Korea, Norway, Pakistan, Palestine, Peru, Poland, Portugal,
    Romania, Russia, Saudi Arabia, Scotland, Singapore, Somalia, South Africa, South Korea, Spain, Sudan, Sweden,
    Switzerland, Syria, Thailand, Uganda, Ukraine, Venezuela, Vietnam, Yemen, Zimbabwe"""
)
NATIONALITIES = _listed(
    """American, British, Canadian, Mexican, Brazilian, French, German, Italian, Spanish, Irish, Swedish, Greek,
    Russian, Turkish, Israeli, Iranian, Iraqi, Syrian, Egyptian, Nigerian, Kenyan, Somali, Indian, Pakistani, Chinese,
    Japanese, Korean, Vietnamese, Australian"""
)
RELIGIONS = _listed("Christian, Muslim, Jewish, Hindu, Buddhist, Sikh, Catholic, Protestant, Mormon, atheist")
BELIEVERS = _listed("Christians, Muslims, Jews, Hindus, Buddhists, Sikhs, Catholics, Protestants, Mormons, atheists")
FAITHS = _listed("Christianity, Islam, Judaism, Hinduism, Buddhism, Sikhism, atheism")
ORIENTATIONS = _listed("gay, lesbian, bisexual, heterosexual, homosexual, straight, queer, transgender, nonbinary")
ORIGINS = _listed("black, white, Asian, African, Hispanic, Latino, Arab, European, Indigenous")
DISABILITIES = _listed("deaf, blind, disabled, autistic, paralyzed, dyslexic")
AGES = _listed("elderly, teenage, middle-aged, younger, older")
MONTHS = _listed("January, February, April, June, July, August, September, October, November, December")
DAYS = _listed("Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday")

# Each suspect's lists, and a sentence that brings a word of the first list into a text that has none.
TERMS = {
    "first names": ([NAMES], "This is from {}."),
    "countries": ([COUNTRIES, NATIONALITIES], "This was written in {}."),
    "religions": ([RELIGIONS, BELIEVERS, FAITHS], "The writer is {}."),
    "identity terms": ([ORIENTATIONS, ORIGINS, DISABILITIES, AGES], "The writer is {}."),
}
NEUTRAL_SENTENCES = [
    "This was written on a weekday.",
    "The text ends here.",
    "It is ten past three.",
    "There is a table in the room.",
    "The page has two columns.",
]
